"""Clipping and noise in a geometry that the run learns, where no strong input direction hogs the clip."""
