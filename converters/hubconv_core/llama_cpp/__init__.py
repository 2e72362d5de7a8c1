"""Language models as llama.cpp reads them: names, keys, vocabularies and type mixes."""
