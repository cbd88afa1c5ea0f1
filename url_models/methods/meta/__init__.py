"""Methods that `train` teaches on many tasks, and the objectives that train a plain backbone."""
