"""What a private step costs on large models, beside a plain step and beside other libraries."""
