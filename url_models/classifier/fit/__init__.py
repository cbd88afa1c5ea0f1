"""From embedded examples to a head, with its estimate and its familiarity. Nothing here reads an image or a text."""
