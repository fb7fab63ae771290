"""Where the objects are in the training images: by COS, or by a saliency detector."""
