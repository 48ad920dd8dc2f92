"""Rules against verbatim repeats: DRY and the n-gram rule."""
