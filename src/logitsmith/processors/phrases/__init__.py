"""Rules that forbid given words: as token sequences, or as text however it is tokenised."""
