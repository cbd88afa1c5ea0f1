"""`auto`: `whitened` on several depths of the backbone at once, weighted as the support set finds them useful."""

from url_models.methods.whitened import Whitening


class Auto(Whitening):
    name = "auto"
    uses_views = True
