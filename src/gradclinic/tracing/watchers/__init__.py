"""Each of these follows one way in which a write gets past autograd's check."""
