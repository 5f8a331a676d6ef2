"""How ``run`` spends a budget: ``policy`` decides, and the rest carries it out."""
