"""Where drafts come from, and how many of them a step takes."""
