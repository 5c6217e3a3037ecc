"""Records to words: reports, advice, and notes for autograd's other refusals."""
