"""`report.html`, for a run and for a comparison. It is made from the run folders alone."""
