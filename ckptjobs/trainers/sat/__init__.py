"""SwissArmyTransformer (SAT), and GLM-130B, which it trained."""
