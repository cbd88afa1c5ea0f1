"""Training teachers and multi-domain backbones, and URL distillation."""
