"""The public interface: loading, generating, chats and saved state."""
