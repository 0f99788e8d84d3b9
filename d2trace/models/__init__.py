"""From a config and weights to an eager model. The one home of detectron2 version differences."""
