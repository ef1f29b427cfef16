"""From the data to global batches on the devices."""
