"""Animals with Attributes 2: its folder, 28 parent classes, the knowledge about them, and the predictors."""
