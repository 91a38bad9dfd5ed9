"""Many runs at once: comparing, tuning and reporting."""
