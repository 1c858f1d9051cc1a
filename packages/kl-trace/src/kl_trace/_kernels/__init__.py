"""From recorded launches to cubins and kernel specs. All use of Triton's compiler is here."""
