"""What every other part builds on: the record, values on devices, settings and the error reporter."""
