"""The rules by which an attack counts and a defence is scored. Attacks, `fit`, `bench` and `selftest` share them."""
