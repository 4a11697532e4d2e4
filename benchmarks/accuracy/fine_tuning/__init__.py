"""Fine-tuning pretrained models: one untuned run, against Opacus at its best."""
