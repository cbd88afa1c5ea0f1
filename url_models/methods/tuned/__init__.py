"""Methods that take gradient steps on a copy of the backbone for each task."""
