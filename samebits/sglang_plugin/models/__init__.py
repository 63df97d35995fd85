"""The package that SGLang searches for model classes. It keeps SGLang from importing all of its own."""
