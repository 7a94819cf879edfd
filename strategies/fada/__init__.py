"""FADA (Peng et al., ICLR 2020), adapted to rounds and to a public target."""
