"""The inspector: a page that shows what each stage of the sampler did to each token."""
