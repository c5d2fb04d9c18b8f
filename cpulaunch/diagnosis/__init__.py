"""How `ps` finds running workers, samples them and judges them."""
