"""What users call: each joins the packages below into one job."""
