"""Labels as users write them: their spelling, tables of them, and whether an example has one or several."""
