"""Works out, from a decoder's graph alone, what its inputs mean and how it uses its cache."""
