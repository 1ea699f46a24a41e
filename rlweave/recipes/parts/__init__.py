"""The parts of pipelines that several recipes share."""
