"""Recipes, single runs, studies and the claims of the lessons."""
