"""Work on all cores, in processes that leave nothing behind. `job.Job` is the way in.

These are not `multiprocessing`'s, nor grain's, which are built on them. Those run the user's script
again, and a parent that is killed leaves them running, with their named shared memory.
"""
