"""Times PyTorch's steps without a change to the loop. docs/integrations.md gives the method."""
