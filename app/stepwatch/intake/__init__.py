"""From request bodies to validated writes. Every refusal names the field and the cause."""
