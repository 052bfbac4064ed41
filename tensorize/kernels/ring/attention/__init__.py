"""Attention on `wgmma`, with the softmax of one tile beside the products of its neighbours."""
