"""What would improve a classifier, and the page in which a person does so."""
