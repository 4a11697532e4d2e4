"""The files that hold a plan and the progress of its runs, each with a checksum."""
