"""For use at a GPU: annotating a program, capturing it, and measuring ceilings. PyTorch is optional."""
