"""Plans: tiles, owners and order as plain data, made with no cluster. Private."""
