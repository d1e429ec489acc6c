"""What the tests share: tiny real models, float64 oracles, graph recording and offline compilation."""
