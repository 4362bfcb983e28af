"""Per-example gradients of any autograd graph, and products with them."""

from pathkernel.gradients.factors import Dense, Gradient, Metric, widened, working_dtype
from pathkernel.gradients.general import Products
from pathkernel.gradients.matmul import inner_products
from pathkernel.gradients.routes import ExampleGradients, Layerwise

__all__ = [
    "Dense",
    "ExampleGradients",
    "Gradient",
    "Layerwise",
    "Metric",
    "Products",
    "inner_products",
    "widened",
    "working_dtype",
]
