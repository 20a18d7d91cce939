"""Fine-tuning ALBERT on GLUE: data, runs, results and plots."""
