"""Published methods, one to a file. They use only the public interface, and so are examples for your own."""
