"""The public interface, which wires the layers together."""
