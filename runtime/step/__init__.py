"""Running a generated forward and backward within torch's autograd."""
