"""Finds the objects in the training images, with COS or with a saliency detector."""
