"""This package sends torch's large float32 matrix products to the oneDNN in torch's own wheel.

Start with `activation.py`, which decides whether and when. `kernels.py` multiplies, and `shapes.py` picks the products.
"""
