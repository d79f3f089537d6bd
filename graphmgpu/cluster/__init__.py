"""Settings, and starting a cluster from them. Import the public names from `graphmgpu`."""
