"""Distils a draft head from the replies of its target. `job.train_draft` is the way in."""
