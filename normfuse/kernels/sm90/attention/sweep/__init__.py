"""This is the backward of the bare attention, for any keys, masks and head sizes."""
