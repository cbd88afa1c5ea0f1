"""Meta-Dataset's TFRecords. TensorFlow decodes them, because its JPEG decoder defines the benchmark's pixels."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from url_models.data.domain import Pixels
from url_models.errors import UserError

_BATCH = 64  # records decoded at once: enough for QuickDraw's throughput, few enough for ImageNet's memory


@cache
def _tensorflow() -> tuple[Any, Any]:
    """TensorFlow, and a decoder of a batch of records that is traced once for all files."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        import tensorflow as tf
    except ImportError as error:
        raise UserError("Reading records needs TensorFlow. In the checkout: pip install '.[meta-dataset]'") from error
    tf.config.set_visible_devices([], "GPU")

    def decode_one(encoded: Any) -> Any:
        image = tf.io.decode_image(encoded, channels=3, expand_animations=False)
        return tf.reshape(image, [-1]), tf.shape(image)

    def decode(records: Any) -> Any:
        encoded = tf.io.parse_example(records, {"image": tf.io.FixedLenFeature([], tf.string)})["image"]
        outputs = (tf.RaggedTensorSpec([None], tf.uint8), tf.TensorSpec([3], tf.int32))
        pixels, shapes = tf.map_fn(decode_one, encoded, fn_output_signature=outputs)
        return pixels.flat_values, shapes

    return tf, tf.function(decode, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)


def record_file(folder: Path, class_id: int) -> Path:
    path = folder / f"{class_id}.tfrecords"
    if not path.is_file():
        raise UserError(f"{path} is missing, though the specification lists class {class_id}. Copy the records again.")
    return path


def read_records(path: Path, wanted: np.ndarray) -> Iterator[Pixels]:
    """The images of a file where `wanted` is true. It has one entry per image in the specification."""
    tf, decode = _tensorflow()
    count = 0
    try:
        for records in tf.data.TFRecordDataset(str(path)).batch(_BATCH):
            chosen = np.flatnonzero(wanted[count : count + len(records)])
            count += len(records)
            if len(chosen):
                pixels, shapes = (tensor.numpy() for tensor in decode(tf.gather(records, chosen)))
                yield from map(np.reshape, np.split(pixels, shapes.prod(axis=1).cumsum()[:-1]), shapes)
    except tf.errors.DataLossError as error:
        raise UserError(f"{path} is truncated or corrupt. Copy or convert it again.") from error
    except tf.errors.InvalidArgumentError as error:
        raise UserError(f"{path} holds a record that is not a decodable image. Convert it again.") from error
    if count != len(wanted):
        raise UserError(f"{path} holds {count} images, but the specification says {len(wanted)}. Convert it again.")
