"""The generator: layout encoders, the ControlNet, the UNet, the pipeline and the MagicDrive converter."""
