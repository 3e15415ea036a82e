"""One file for each part. Its `measure(rig)` prints tables of figures and yields `Target`s."""
